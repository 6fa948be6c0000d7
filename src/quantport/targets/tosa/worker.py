"""A script that runs Arm's reference model for its parent, until its input closes."""

import os
import pickle
import signal
import sys


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt ends
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the model prints must not mix with the replies
    import tosa_reference_model

    while requests.peek(1):
        flatbuffer, inputs = pickle.load(requests)
        os.ftruncate(2, 0)  # the log holds the latest call only
        os.lseek(2, 0, os.SEEK_SET)
        outputs, status = tosa_reference_model.run(flatbuffer, inputs, tosa_level="EIGHTK")
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            sys.exit(status.name)
        pickle.dump([output.tobytes() for output in outputs], replies)
        replies.flush()


if __name__ == "__main__":
    main()
