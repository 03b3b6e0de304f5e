"""The names that `tune` takes from here. They are defined in `cubinery_aot.printing`."""

from cubinery_aot.printing import as_entry, echo_json, json_option

__all__ = ["as_entry", "echo_json", "json_option"]
