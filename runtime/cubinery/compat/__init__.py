"""Other libraries' signatures over our kernels, so that an existing caller changes only an import."""
