"""Model providers: their endpoints, wire formats, prices and errors."""
