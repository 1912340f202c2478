from fanfold.cli import main
from fanfold.cli.pipes import tolerating_closed_pipes

with tolerating_closed_pipes():
    main()
