"""The sums that describe the cost of one block."""


class BlockCost:
    """Sums over a block's operators. Times are device time; host time follows from the kernel launches."""

    forward_s: float = 0.0
    backward_s: float = 0.0
    weight_grad_s: float = 0.0  # the part of backward that a zero-bubble schedule can put off
    selective_s: float = 0.0  # forward work that selective recompute repeats
    after_saving_s: float = 0.0  # forward work after the last tensor that backward needs has been saved
    reference_s: float = 0.0  # this and the next: DPO's pass through the reference model
    reference_launches: float = 0.0
    forward_launches: float = 0.0
    backward_launches: float = 0.0
    routed_forward_launches: float = 0.0  # this and the next: those that only a whole-step graph holds
    routed_backward_launches: float = 0.0
    replayed_launches: float = 0.0  # of both passes, which CUDA graphs make in the host's place
    saved_bytes: float = 0.0
    selective_bytes: float = 0.0  # what is still saved under selective recompute
    scratch_bytes: float = 0.0  # the largest operator's gradients, while its backward runs
    weight_bytes: float = 0.0  # the 16-bit gradients of its distinct weights, before they are accumulated
    dense_parameters: float = 0.0
    expert_parameters: float = 0.0
    matmul_s: float = 0.0  # this field and the later times split forward plus backward by kind of work
    attention_s: float = 0.0
    small_s: float = 0.0
    host_s: float = 0.0
    tp_s: float = 0.0
    cp_s: float = 0.0
    ep_s: float = 0.0

    @property
    def work_s(self) -> float:
        return self.forward_s + self.backward_s

    def add(self, other: "BlockCost") -> None:
        """Each sum is named, since compiled code is slow to loop over names."""
        self.forward_s += other.forward_s
        self.backward_s += other.backward_s
        self.weight_grad_s += other.weight_grad_s
        self.selective_s += other.selective_s
        self.after_saving_s += other.after_saving_s
        self.reference_s += other.reference_s
        self.reference_launches += other.reference_launches
        self.forward_launches += other.forward_launches
        self.backward_launches += other.backward_launches
        self.routed_forward_launches += other.routed_forward_launches
        self.routed_backward_launches += other.routed_backward_launches
        self.replayed_launches += other.replayed_launches
        self.saved_bytes += other.saved_bytes
        self.selective_bytes += other.selective_bytes
        self.scratch_bytes += other.scratch_bytes
        self.weight_bytes += other.weight_bytes
        self.dense_parameters += other.dense_parameters
        self.expert_parameters += other.expert_parameters
        self.matmul_s += other.matmul_s
        self.attention_s += other.attention_s
        self.small_s += other.small_s
        self.host_s += other.host_s
        self.tp_s += other.tp_s
        self.cp_s += other.cp_s
        self.ep_s += other.ep_s
