"""Our kernels that are no GEMMs. The entry `cubinery:NAME` builds the module of that name as a user's kernel."""
