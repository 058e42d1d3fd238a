"""`--model FILE:EXPRESSION`: the only code that we ever run, and no more of it than needed."""
