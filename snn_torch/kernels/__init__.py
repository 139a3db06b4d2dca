"""Back ends of the table form. `torch_backend.Kernel` defines every operation; Numba and Triton override some."""
