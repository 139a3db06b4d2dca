"""The network's equations as pure torch functions: the reference against which the kernels are tested."""
