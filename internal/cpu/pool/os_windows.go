package pool

import "golang.org/x/sys/windows"

func yieldCore() { windows.SleepEx(0, false) }
