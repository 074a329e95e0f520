"""Image sandboxes: namespaces on an overlay of an image's layers, with no container engine."""
