// Package winservice runs Sluice under the Windows service manager.
package winservice
