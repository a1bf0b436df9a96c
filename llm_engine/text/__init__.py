"""The frontend turns a request into token ids, and tokens back into text. It imports no tensor library."""
