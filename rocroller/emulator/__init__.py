"""Runs AMD code objects on the CPU, from their bytes, and checks them more strictly than hardware does."""

from rocroller.emulator.launch import run
from rocroller.emulator.memory import Blank
from rocroller.emulator.profiling.profiler import profile

__all__ = ["Blank", "profile", "run"]
