from tests.fuzz import constraints, files, outputs, requests

TARGETS = [*requests.TARGETS, *files.TARGETS, *outputs.TARGETS, *constraints.TARGETS]
