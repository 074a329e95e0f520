"""Statistics over trial outcomes, and the reports that present them."""
