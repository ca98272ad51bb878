"""The only folder that imports doit, which orders and schedules the steps. Receipts decide what is stale."""
