"""Text in and out: a request becomes token ids, and tokens become text. No tensor library is imported here."""
