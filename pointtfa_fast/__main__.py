from pointtfa_fast.cli import main

raise SystemExit(main())
