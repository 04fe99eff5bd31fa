@echo off
rem Installs Strata into .venv if it has to, then runs `strata ARGS`. `START-HERE.bat test` runs the tests.
setlocal
set "FOUND=py -3"
%FOUND% -c "" >nul 2>&1
if "%ERRORLEVEL%"=="0" goto found
set "FOUND=python"
%FOUND% -c "" >nul 2>&1
if not "%ERRORLEVEL%"=="0" goto no_python

:found
%FOUND% "%~dp0strata_cli\installer\start.py" %*
set "STATUS=%ERRORLEVEL%"
goto end

:no_python
echo Error: Strata needs Python 3.11 or later. Install it, then run this again: 1>&2
echo   winget install Python.Python.3.13 1>&2
set "STATUS=1"

:end
rem After a double click, the window would close before the error could be read.
if not "%STATUS%"=="0" if "%~1"=="" pause
exit /b %STATUS%
