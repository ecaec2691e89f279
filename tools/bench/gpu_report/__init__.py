"""The parts of gpu.py.

`correctness`, `speed` and `resources` each write a section of the report. `models` has what they run, and `runner` runs it.
"""
