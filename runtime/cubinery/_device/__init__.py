"""The CUDA driver, and other libraries' arrays and streams."""
