"""Whose each token of a prompt is. In arrays, a role is its index in ROLES."""

ROLES = ("image", "delimiter", "template", "user", "assistant")
IMAGE, DELIMITER, TEMPLATE, USER, ASSISTANT = range(len(ROLES))
TEXT_ROLES = ROLES[TEMPLATE:]
