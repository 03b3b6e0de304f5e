"""Races the library against its peers. Only `chart`, `command`, `report` and `suites` work without torch."""
