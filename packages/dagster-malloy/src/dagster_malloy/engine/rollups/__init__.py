"""Which rollups a query may read: those of its sources that provably hold the current rows."""
