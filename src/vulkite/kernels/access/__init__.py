"""How a kernel reads its operands and writes its results, with fused ops on the way."""
