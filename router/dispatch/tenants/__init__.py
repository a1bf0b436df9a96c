"""Fair share between tenants, and their limits. There is no I/O here, and no clock."""
