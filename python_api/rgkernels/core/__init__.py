"""Plain data that every layer shares: operands, layouts, iterations and their plans, and rules."""
