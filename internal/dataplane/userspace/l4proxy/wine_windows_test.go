package l4proxy

import "golang.org/x/sys/windows"

var underWine = windows.NewLazySystemDLL("ntdll.dll").NewProc("wine_get_version").Find() == nil
