from jaxrlhf.cli import app

app(prog_name="jaxrlhf")
