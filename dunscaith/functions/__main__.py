"""What a function's job runs. Any arguments are the function's to read in `sys.argv`."""

from dunscaith.functions.worker import run

if __name__ == "__main__":
    run()
