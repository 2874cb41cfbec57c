"""One reader for each way that records are kept. `actcache.data.sources` chooses among them."""
