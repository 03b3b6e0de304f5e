"""What kernels compute: operations, formats, architectures and variants. The build side reads these too."""
