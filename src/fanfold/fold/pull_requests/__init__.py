"""`--pr`: pushing a result, opening pull requests for it, and hearing what comes back."""

from fanfold.fold.pull_requests.proposals import PullRequests

__all__ = ["PullRequests"]
