from treadle.cli.main import app

app(prog_name="treadle")
