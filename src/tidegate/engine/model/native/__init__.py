"""Kernels in C for a CPU, compiled on first use. The modules above have all the same in PyTorch."""
