"""Loggers that are named after their modules, which is how TORCH_LOGS finds those outside of torch."""

import logging

# Like torch's, they do not follow the root logger. If torch was imported first, it may have set a level already.
if (_package := logging.getLogger(__package__)).level == logging.NOTSET:
    _package.setLevel(logging.WARNING)


def logger_for(module: str) -> logging.Logger:
    return logging.getLogger(module)
