"""Inputs, keys, the graph, reasons and the scheduler. No I/O."""
