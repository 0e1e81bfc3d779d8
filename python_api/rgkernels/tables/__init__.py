"""The tuning tables that ship with the package, one for each GPU architecture."""
