"""Keeps one request's choice of a grammar backend from becoming everybody's."""

from galley.server.engine.launch import Launch


def configure(launch: Launch) -> None:
    if launch.args.structured_outputs_config.backend == "auto":
        launch.enable("grammar_backends")
