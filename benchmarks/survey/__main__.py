import sys

from benchmarks.survey.run import main

sys.exit(main())
