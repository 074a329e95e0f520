"""OCI images: references, registries, layers and the user namespace that owns their files."""
