"""`cubinery export-c`: kernels as a C header and source that need only libcuda."""
