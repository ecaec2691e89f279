"""The parts of budgets.py.

`tapes` asks hipc for tapes and their kernels, `machine_code` reads a kernel, and `toolchain` runs the programs for both.
`measures` has every budget, in the types of `budget`. `report` prints the results.
"""
