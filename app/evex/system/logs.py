import logging

from pythonjsonlogger.json import JsonFormatter


def log_as_json() -> None:
    """One JSON object a line on stderr. Keys passed as `extra` become fields."""
    handler = logging.StreamHandler()
    renamed = {"levelname": "level", "name": "component", "message": "event"}
    handler.setFormatter(JsonFormatter(list(renamed), rename_fields=renamed, timestamp="time"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("evex").setLevel(logging.INFO)
