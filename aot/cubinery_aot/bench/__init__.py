"""Races the library against its peers. Only `command`, `report` and `suites` work without torch."""
