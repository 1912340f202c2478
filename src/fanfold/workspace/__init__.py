"""What commands find around their tree: the user's dependencies and toolchains, and a private home."""
