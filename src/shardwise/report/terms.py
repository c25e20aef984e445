"""What the short words of a report mean. A page explains those that it uses."""

import re

TERMS = {
    "tp": "Tensor parallelism: the devices that share each layer's matrices.",
    "pp": "Pipeline parallelism: the stages that the layers are divided among.",
    "vpp": "Virtual pipeline: the chunks of layers that each stage holds.",
    "cp": "Context parallelism: the devices that share each sequence.",
    "ep": "Expert parallelism: the devices that the experts are divided among.",
    "etp": "Tensor parallelism within each expert.",
    "dp": "Data parallelism: the copies that each take their own share of the batch.",
    "micro batch": "The sequences that one copy computes at a time.",
    "zero": "What the copies shard: the optimizer (1), the gradients too (2), the weights too (3).",
    "recompute": "Activation checkpointing: what is computed again in backward, to save memory.",
    "stage-layers": "The layers of each chunk of the pipeline, in order. 6x3 stands for 6,6,6.",
    "cuda-graphs": "Whether kernels are recorded once and replayed, so that the host need not launch each.",
    "DDP": "Data parallelism in which every device holds the whole model and its optimizer.",
    "FSDP": "PyTorch's way to shard a model's state over the devices.",
    "ZeRO": "DeepSpeed's way to shard a model's state. Its number means the same as zero.",
    "chance to fit": "How likely the real run is to stay within the device's memory; in a table, fits.",
    "pipeline bubble": "The time for which a stage waits for the other stages.",
    "logits": "The scores of the whole vocabulary for each token, from which the loss is computed.",
    "workspace": "Short-lived buffers, such as gathered weights.",
    "allocator": "Memory that PyTorch holds but cannot use, since it is in fragments.",
    "MFU": "Model FLOPs utilisation: the model's arithmetic, as a share of the devices' 16-bit peak.",
    "bias": "The mean error with its sign. Above 0, the predictions are too slow.",
    "in range": "The share of the measurements that lie within the predicted 80% range.",
    "fit right": "The share of the runs for which fitting, or running out of memory, was predicted rightly.",
    "OOM": "Out of memory.",
    "TTFT": "Time to first token, from a request's arrival.",
    "TPOT": "Time per output token: a request's mean, after its first token.",
    "ITL": "Inter-token latency: each single gap between two tokens.",
    "p90": "The time within which 90% of the requests lie; p99 likewise.",
    "KV": "The cache of keys and values that a running request holds in memory.",
    "Goodput": "The requests a second that meet every target.",
    "preemptions": "How often a running request lost its KV cache, for want of memory.",
    "closed loop": "A fixed number of users, each of whom sends a request when the last one is answered.",
    "mtp": "Multi-token prediction: the draft tokens that are tried in each step.",
    "max-seqs": "The most requests that one engine runs at once.",
    "max-batch-tokens": "The most tokens that one engine computes in a step.",
    "max-model-len": "The longest request that an engine accepts, prompt and output together.",
    "80% range": "Four in five real runs should fall within it.",
}


def terms_in(text: str) -> dict[str, str]:
    """A term may be spelt as an option, a key or a column, and be followed by its value, as in tp2."""
    text = re.sub(r"--\S*bias\S*", "", text)  # a layer's bias, in a launch flag
    spaced = re.sub(r"[\s_-]", " ", text)
    present = (term for term in TERMS if term.replace("-", " ") in spaced)  # a pattern is slow to compile
    patterns = {term: re.sub("[ -]", r"[\\s_-]", term) for term in present}
    return {term: TERMS[term] for term in patterns if re.search(rf"\b{patterns[term]}(?![A-Za-z])", text)}
