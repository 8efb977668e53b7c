"""The Triton kernels, and the SGD backend that keeps its rows and weights on a GPU.

May import `torch.table_layout` and `torch.feature_batch`. Only `factory` imports without Triton.
"""
