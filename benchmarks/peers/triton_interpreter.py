"""Time a peer kernel on Triton's CPU interpreter. That is chosen when Triton is imported, so it gets a process."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path


def interpret(case, grid, args):
    """The CPU seconds that the better of two runs takes, and the arguments afterwards. It needs torch."""
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((case, grid, args)),
        stdout=subprocess.PIPE,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    return pickle.loads(done.stdout)


def main():
    import torch

    from benchmarks.peers.triton_amd import CASES

    name, grid, args = pickle.load(sys.stdin.buffer)
    values = [torch.from_numpy(arg) if arg.ndim else arg.item() for arg in args]
    times = []
    for _ in range(2):
        start = time.process_time()
        CASES[name].function[(grid,)](*values, **CASES[name].constants)
        times.append(time.process_time() - start)
    pickle.dump((min(times), args), sys.stdout.buffer)


if __name__ == "__main__":
    main()
