"""Which parameters go to the method, and which to the auxiliary AdamW."""
