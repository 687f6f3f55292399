"""What a run's owner types."""


def admin(lab, owner, *args, status=0):
    owner.await_event("start")
    return lab.command("peer.admin", "--dir", owner.folder, *args).wait(status)


def invite(lab, owner, name, *flags):
    words = admin(lab, owner, "invite", "--name", name, *flags).split()
    return next(word for word in words if word.startswith("diloco1-"))
