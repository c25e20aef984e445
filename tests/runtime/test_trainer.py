import pytest
from transformers import Trainer, TrainingArguments

from shardwise.runtime import apply_features
from tests.runtime.blocks import CHUNK_LOSS, assert_same, relative_error, wrappers
from tests.runtime.tiny import tiny_batch, tiny_model


def run(model, folder, **arguments):
    """The losses logged over three steps and an evaluation, and how far each weight moved."""
    batch = tiny_batch(rows=18, length=24)
    rows = [{key: value[row] for key, value in batch.items()} | {"note": "unused"} for row in range(18)]
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    settings = TrainingArguments(
        output_dir=folder,
        max_steps=3,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **arguments,
    )
    trainer = Trainer(model=model, args=settings, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    moves = {name: weight - start[name] for name, weight in model.state_dict().items()}
    return [*losses, trainer.evaluate()["eval_loss"]], moves


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
@pytest.mark.parametrize(
    ("kind", "arguments"), [("llama", {"gradient_checkpointing": True}), ("qwen3_moe", {}), ("gemma2", {})]
)
def test_the_trainer_takes_the_same_steps(kind, arguments, tmp_path):
    model = tiny_model(kind)
    apply_features(model, wrappers(reentrant=True) | CHUNK_LOSS)
    assert_same(run(model, tmp_path, **arguments), run(tiny_model(kind), tmp_path))


def test_the_trainers_mixed_precision_agrees_within_rounding(tmp_path):
    model = tiny_model()
    apply_features(model, wrappers() | CHUNK_LOSS)
    (losses, moves), (plain_losses, plain_moves) = (
        run(each, tmp_path, bf16=True) for each in (model, tiny_model())
    )
    assert losses == pytest.approx(plain_losses, rel=2e-3)
    assert relative_error(moves, plain_moves) < 0.05
