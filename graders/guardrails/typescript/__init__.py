"""Static evaluation of TypeScript and JavaScript."""
