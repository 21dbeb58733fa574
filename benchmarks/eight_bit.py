"""AdamW with 8-bit state beside torch's: memory, loss and the processor's time for a step.

python benchmarks/eight_bit.py

It needs bitsandbytes and torchao. The three models take each step in turn, on the same batch.
"""

import statistics
import time

import torch
from transfer_tasks import llama, loss_of, python_manual

import hydra_optim

WIDTH, STEPS, BATCH_SIZE = 128, 300, 16
CONTENDERS = {
    "torch": ["optimizer=adamw"],
    "bitsandbytes": ["optimizer=adamw8bit"],
    "torchao": ["optimizer=adamw8bit", "optimizer._target_=torchao.optim.AdamW8bit"],
}


def size_in_bytes(value: object) -> int:
    if not isinstance(value, torch.Tensor):
        return 0
    if hasattr(value, "__tensor_flatten__"):  # torchao's state is a subclass around plain tensors
        return sum(getattr(value, name).nbytes for name in value.__tensor_flatten__()[0])
    return value.nbytes


class Contender:
    def __init__(self, overrides: list[str]) -> None:
        torch.manual_seed(0)
        cfg = hydra_optim.compose(*overrides, "optimizer.lr=3e-3", "schedule=cosine")
        self.model = llama(WIDTH)
        self.optimizer = hydra_optim.build_optimizer(self.model, cfg)
        self.scheduler = hydra_optim.build_scheduler(self.optimizer, cfg, total_steps=STEPS)
        self.seconds = []

    def step(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        loss_of(self.model, inputs, labels).backward()
        start = time.process_time()
        self.optimizer.step()
        self.seconds.append(time.process_time() - start)
        self.scheduler.step()

    def bytes_a_parameter(self) -> float:
        values = {id(v): v for entry in self.optimizer.state.values() for v in entry.values()}
        return sum(map(size_in_bytes, values.values())) / self.model.num_parameters()


def main() -> None:
    torch.set_num_threads(1)
    (inputs, labels), validation = python_manual()
    contenders = {name: Contender(overrides) for name, overrides in CONTENDERS.items()}
    for batch in torch.randint(len(labels), (STEPS, BATCH_SIZE)):
        for each in contenders.values():
            each.step(inputs[batch], labels[batch])
    print("| library | bytes of state a parameter | validation loss | time of a step |")
    print("|---|---|---|---|")
    for name, each in contenders.items():
        with torch.no_grad():
            loss = loss_of(each.model.eval(), *validation)
        ratio = statistics.median(each.seconds) / statistics.median(contenders["torch"].seconds)
        print(f"| {name} | {each.bytes_a_parameter():.2f} | {loss:.3f} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
