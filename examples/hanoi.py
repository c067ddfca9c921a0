"""The Tower of Hanoi as a StepAgent: the model picks each move, and the code keeps the rules.

Usage: python hanoi.py MODEL [DISKS], such as: python hanoi.py openai/gpt-6.1-sol 3
"""

import sys
from typing import Literal

from pydantic import BaseModel

from roundpen import StepAgent, create_client

Pegs = dict[str, list[int]]


class Move(BaseModel):
    source: Literal["A", "B", "C"]
    target: Literal["A", "B", "C"]


class Hanoi(StepAgent[Pegs]):
    response_format = Move

    def create_initial_state(self, disks: int) -> Pegs:
        return {"A": list(range(disks, 0, -1)), "B": [], "C": []}

    def generate_step_prompt(self, state: Pegs) -> str:
        return (
            f"Tower of Hanoi. The pegs, each from bottom to top: {state}. All disks have to reach C. "
            'Give the best next move as JSON, such as {"source": "A", "target": "B"}.'
        )

    def validate_step_result(self, state: Pegs, step: Move) -> bool | str:
        source, target = state[step.source], state[step.target]
        if not source:
            return f"Peg {step.source} is empty."
        if target and target[-1] <= source[-1]:
            return f"Disk {source[-1]} can only go on a larger disk or an empty peg."
        return True

    def update_state(self, state: Pegs, step: Move) -> Pegs:
        state[step.target].append(state[step.source].pop())
        return state

    def is_solved(self, state: Pegs) -> bool:
        return not state["A"] and not state["B"]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    disks = int(sys.argv[2]) if len(sys.argv) > 2 else 3
    trace = Hanoi(create_client(sys.argv[1]), max_steps=2 ** (disks + 1)).execute_sync(disks)
    print(*trace, sep="\n")
    print(f"{trace.status}: {len(trace.steps)} moves in {trace.usage.calls} calls")
    sys.exit(trace.error)
